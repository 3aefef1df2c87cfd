package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/examples/server/internal/model"
)

// refusal is an error that the server sent.
type refusal struct {
	Code   string `json:"code"`
	Text   string `json:"error"`
	tokens int    // that came before it
}

func (r *refusal) Error() string { return fmt.Sprintf("after %d tokens: %s", r.tokens, r.Text) }

// ask sends one request, on a transport that uses no proxy and follows no redirect.
func ask(ctx context.Context, via *http.Transport, method, url, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	return via.RoundTrip(req)
}

// generate asks for count tokens, and checks the answer.
func generate(ctx context.Context, via *http.Transport, url, prompt string, count int, each func()) error {
	response, err := ask(ctx, via, "POST", url+"/generate", fmt.Sprintf(`{"prompt":%q,"max_tokens":%d}`, prompt, count))
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	return verify(response.Body, prompt, count, each)
}

// verify calls each for every right token, and returns nil only for a whole
// answer. A *refusal is the server's own error.
func verify(answer io.Reader, prompt string, count int, each func()) error {
	lines := bufio.NewReader(answer)
	token := model.Start(prompt)
	var want []byte
	for n := 0; ; n++ {
		line, err := lines.ReadSlice('\n')
		if err != nil {
			return fmt.Errorf("the answer broke off after %d tokens: %w", n, err)
		}
		token = model.Next(token)
		want = append(strconv.AppendUint(append(want[:0], `{"token":`...), uint64(token), 10), "}\n"...)
		if n == count {
			want = []byte(`{"done":true}` + "\n")
		}
		if !bytes.Equal(line, want) {
			if r := (&refusal{tokens: n}); json.Unmarshal(line, r) == nil && r.Code != "" {
				return r
			}
			return fmt.Errorf("%w: line %d for %q is %q, and must be %q", errWrong, n+1, prompt, line, want)
		}
		if n == count {
			_, err := io.Copy(io.Discard, lines) // so that the connection is used again
			return err
		}
		each()
	}
}

var errWrong = errors.New("wrong answer")

// tally is what clients saw.
type tally struct {
	checked int             // tokens, those of the warm-up included
	timed   int             // those within the measurement
	gaps    []time.Duration // before each of those but a request's first
}

func (t *tally) add(other tally) {
	t.checked += other.checked
	t.timed += other.timed
	t.gaps = append(t.gaps, other.gaps...)
}

// turn is one measurement of one server.
type turn struct {
	tally
	elapsed, cpu time.Duration
	threads      int
}

// measure has each client ask for 32 to 128 tokens, again and again. A seed gives
// both modes the same requests.
func measure(ctx context.Context, o options, s *child, seed uint64) (t turn, err error) {
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var timing atomic.Bool
	var clients sync.WaitGroup
	tallies, wrong := make([]tally, o.clients), make([]error, o.clients)
	for i := range tallies {
		clients.Go(func() {
			via := &http.Transport{DisableCompression: true}
			defer via.CloseIdleConnections()
			random := rand.New(rand.NewPCG(seed, uint64(i)))
			mine := tally{gaps: make([]time.Duration, 0, 1024)}
			for running.Err() == nil {
				var last time.Time
				err := generate(running, via, s.url, fmt.Sprint("prompt ", random.Uint64()), 32+random.IntN(97), func() {
					now := time.Now()
					mine.checked++
					if timing.Load() {
						mine.timed++
						if !last.IsZero() {
							mine.gaps = append(mine.gaps, now.Sub(last))
						}
					}
					last = now
				})
				if errors.Is(err, errWrong) { // counts even once the turn is over
					wrong[i] = err
				}
				if err != nil {
					stop(err)
				}
			}
			tallies[i] = mine
		})
	}
	pause := func(d time.Duration) {
		select {
		case <-time.After(d):
		case <-running.Done():
		}
	}

	pause(o.warmUp)
	cpuBefore, _, errBefore := s.usage()
	began := time.Now()
	timing.Store(true)
	pause(o.duration)
	timing.Store(false)
	t.elapsed = time.Since(began)
	t.cpu, t.threads, err = s.usage()
	t.cpu -= cpuBefore

	failure := context.Cause(running)
	stop(nil)
	clients.Wait()
	for _, mine := range tallies {
		t.add(mine)
	}
	if err = cmp.Or(cmp.Or(wrong...), failure, errBefore, err); err == nil && len(t.gaps) == 0 {
		err = fmt.Errorf("no client got two tokens in %v", o.duration)
	}
	return t, err
}

// faultResult is how the clients of one mode fared when the device faulted.
type faultResult struct {
	Run       string  `json:"run"`
	Mode      string  `json:"mode"`
	Device    string  `json:"device"`
	Clients   int     `json:"clients"`
	Errors    int     `json:"got_error"`
	MidStream int     `json:"mid_stream"` // of those, after at least one token
	Hung      int     `json:"hung"`
	LastError float64 `json:"last_error_ms"` // since the last token that any client got
	Healthz   int     `json:"healthz"`
	Example   string  `json:"error"`
}

func (r faultResult) String() string {
	return fmt.Sprintf("%-7s with a fault: %d of %d clients got the error (%d mid-stream), %d hung; the last %.0f ms after the last token; /healthz %d on %s\n        %s",
		r.Mode, r.Errors, r.Clients, r.MidStream, r.Hung, r.LastError, r.Healthz, r.Device, r.Example)
}

// faultRun has every client stream until the device faults. It fails unless each
// is told so, /healthz turns bad, and the server still stops when asked.
func faultRun(ctx context.Context, o options, mode string, cpus []int) (r faultResult, err error) {
	s, err := start(ctx, o, mode, cpus, "-fault-after", strconv.Itoa(o.faultAfter))
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, s.stop(1)) }()

	bounded, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	began := time.Now()
	ends, lastToken, ended := make([]error, o.clients), make([]time.Duration, o.clients), make([]time.Duration, o.clients)
	var clients sync.WaitGroup
	for i := range ends {
		clients.Go(func() {
			via := &http.Transport{DisableKeepAlives: true}
			for ends[i] == nil {
				ends[i] = generate(bounded, via, s.url, fmt.Sprint("client ", i), model.MaxTokens, func() { lastToken[i] = time.Since(began) })
			}
			ended[i] = time.Since(began)
		})
	}
	clients.Wait()

	r = judge(ends)
	r.Mode, r.Device, r.LastError = mode, s.device, milliseconds(slices.Max(ended)-slices.Max(lastToken))
	bounded, cancel = context.WithTimeout(ctx, patience)
	defer cancel()
	if response, err := ask(bounded, &http.Transport{DisableKeepAlives: true}, "GET", s.url+"/healthz", ""); err == nil {
		r.Healthz = response.StatusCode
		_ = response.Body.Close()
	}
	if r.Errors != r.Clients || r.Healthz != http.StatusServiceUnavailable {
		err = fmt.Errorf("%d of %d clients got the error, %d hung, and /healthz gave %d: %s", r.Errors, r.Clients, r.Hung, r.Healthz, r.Example)
	}
	return r, err
}

// judge sorts the clients by how they ended. Its example is an end other than the
// device's error, if there is one.
func judge(ends []error) faultResult {
	r := faultResult{Run: "fault", Clients: len(ends), Example: ends[0].Error()}
	for _, end := range ends {
		if told, ok := errors.AsType[*refusal](end); ok && told.Code == gpuring.ErrDeviceLost.Name() {
			r.Errors++
			r.MidStream += min(told.tokens, 1)
			continue
		}
		r.Example = end.Error()
		if errors.Is(end, context.DeadlineExceeded) {
			r.Hung++
		}
	}
	return r
}
