package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

// served is a server on the simulated device, on a loopback port of its own.
type served struct {
	*engine
	t    *testing.T
	url  string
	stop func()       // as SIGTERM does
	wait func() error // for serve's result
}

func inEachMode(t *testing.T, flags string, fn func(*testing.T, served)) {
	for _, mode := range []string{modeReactor, modeSync} {
		t.Run(mode, func(t *testing.T) { fn(t, start(t, flags+" -mode "+mode)) })
	}
}

func start(t *testing.T, flags string) served {
	c, err := parseFlags(strings.Fields("-device sim -streams 1 -step-base 100us -step-row 1us -stall-after 1m -stall-limit 1m "+flags), io.Discard)
	require.NoError(t, err)
	e, err := open(c, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	require.NoError(t, sim.DelayWrites(e.dev, copyTime))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() { result <- e.serve(ctx, listener) }()
	s := served{e, t, "http://" + listener.Addr().String(), stop, sync.OnceValue(func() error { return rig.Receive(t, result) })}
	t.Cleanup(func() { _ = s.wait() })
	return s
}

// hold keeps the first stream's steps from ending until release is called.
func (s served) hold() (release func()) {
	release, err := sim.Hold(s.workers[0].stream)
	require.NoError(s.t, err)
	s.t.Cleanup(release)
	return release
}

type answer struct {
	status int // 0 if there was no whole answer
	header http.Header
	body   string
}

// send starts a request, and returns a function that waits for the whole answer.
func (s served) send(ctx context.Context, method, path, body string) func() answer {
	req, err := http.NewRequestWithContext(ctx, method, s.url+path, strings.NewReader(body))
	require.NoError(s.t, err)
	done := make(chan answer, 1)
	go func() {
		var a answer
		if response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req); err == nil {
			if text, err := io.ReadAll(response.Body); err == nil {
				a = answer{response.StatusCode, response.Header, string(text)}
			}
			_ = response.Body.Close()
		}
		done <- a
	}()
	return func() answer { return rig.Receive(s.t, done) }
}

func (s served) get(path string) answer { return s.send(s.t.Context(), "GET", path, "")() }

func (s served) ask(prompt string, count int) func() answer {
	return s.send(s.t.Context(), "POST", "/generate", question(prompt, count))
}

func (s served) awaitInFlight(n int) {
	rig.Eventually(s.t, fmt.Sprint(n, " requests in flight"), func() bool { return s.inFlight() == n })
}

func question(prompt string, count int) string {
	return fmt.Sprintf(`{"prompt": %q, "max_tokens": %d}`, prompt, count)
}

func tokenLines(prompt string, count int) string {
	var lines strings.Builder
	for token := model.Start(prompt); count > 0; count-- {
		token = model.Next(token)
		fmt.Fprintf(&lines, "{\"token\":%d}\n", token)
	}
	return lines.String()
}

func whole(prompt string, count int) string { return tokenLines(prompt, count) + "{\"done\":true}\n" }

func assertRefused(t *testing.T, a answer, status int, code gpuring.Code, cause string) {
	t.Helper()
	assert.Equal(t, status, a.status, a.body)
	assert.Equal(t, "application/json", a.header.Get("Content-Type"))
	var said map[string]string
	require.NoError(t, json.Unmarshal([]byte(a.body), &said), a.body)
	assert.Equal(t, code.Name(), said["code"])
	assert.Contains(t, said["error"], cause)
}

func TestEveryClientGetsItsOwnTokens(t *testing.T) {
	inEachMode(t, "-streams 3 -rows 4", func(t *testing.T, s served) {
		var answers []func() answer
		for i := range 30 {
			answers = append(answers, s.ask(fmt.Sprint("é ", i), 1+i))
		}
		for i, a := range answers {
			assert.Equal(t, whole(fmt.Sprint("é ", i), 1+i), a().body)
		}
		assert.Equal(t, 200, s.get("/healthz").status)
		page := s.get("/metrics").body
		assert.Contains(t, page, "\nserver_tokens_total 465\n")
		assert.Contains(t, page, "\nserver_requests_total{code=\"200\"} 30\n")
		streams := map[string]string{modeReactor: "7", modeSync: "3"}[s.mode] // 3 for kernels, 3 for readbacks, 1 for uploads
		assert.Contains(t, page, "\ngpuring_device_streams{device=\"sim:0\"} "+streams+"\n")
		assert.Equal(t, s.mode == modeReactor, s.dev.Stats().ServedByLoop > 0)
	})
}

func TestBadRequestsAreToldWhy(t *testing.T) {
	s := start(t, "")
	post := func(body string) answer { return s.send(t.Context(), "POST", "/generate", body)() }
	for body, cause := range map[string]string{
		``:                                   "must be a JSON object",
		`[1]`:                                "must be a JSON object",
		`{"prompt": "a"`:                     "unexpected EOF",
		`{"prompt": "a"} {}`:                 "goes on after",
		`{}`:                                 "prompt is missing",
		`{"prompt": 7}`:                      "prompt cannot be a JSON number",
		`{"prompt": "a", "max_tokens": 1.5}`: "max_tokens cannot be a JSON number 1.5",
		`{"prompt": "a", "<b>max_token": 1}`: `unknown field "<b>max_token"`,
		"{\"prompt\": \"caf\xe9\"}":          "not UTF-8",
		question("a", 0):                     "max_tokens is 0",
		question("a", model.MaxTokens+1):     "from 1 to 4096",
	} {
		a := post(body)
		assertRefused(t, a, 400, gpuring.ErrInvalid, cause)
		assert.NotContains(t, a.body, "<b>")
	}
	assertRefused(t, post(question(strings.Repeat("a", maxBody), 1)), 413, gpuring.ErrLimit, "over 65536 bytes")
	assert.Equal(t, 405, s.get("/generate").status)
	assert.Zero(t, s.steps.Load())
	assert.Equal(t, whole("a", defaultTokens), post("\ufeff {\"Prompt\": \"a\"}\r\n").body)
}

func TestOverloadIsRefusedAndPasses(t *testing.T) {
	inEachMode(t, "-rows 1 -queue 1", func(t *testing.T, s served) {
		release := s.hold()
		first, second := s.ask("a", 3), s.ask("b", 3)
		s.awaitInFlight(2)
		refused := s.ask("c", 3)()
		assertRefused(t, refused, 503, gpuring.ErrLimit, "full")
		assert.Equal(t, "1", refused.header.Get("Retry-After"))
		release()
		assert.Equal(t, whole("a", 3), first().body)
		assert.Equal(t, whole("b", 3), second().body)
		assert.Equal(t, whole("c", 3), s.ask("c", 3)().body)
	})
}

func TestADisconnectFreesItsRow(t *testing.T) {
	inEachMode(t, "-rows 1 -step-base 10ms", func(t *testing.T, s served) {
		ctx, disconnect := context.WithCancel(t.Context())
		leaver := s.send(ctx, "POST", "/generate", question("a", model.MaxTokens))
		s.awaitInFlight(1)
		behind := s.ask("b", 2)
		s.awaitInFlight(2)
		disconnect()
		assert.Zero(t, leaver().status)
		assert.Equal(t, whole("b", 2), behind().body)
		assert.EqualValues(t, 1, s.cancelled.Load())
	})
}

// unread answers into a connection that has no buffer, and that nobody reads.
type unread struct{ net.Conn }

func (unread) Header() http.Header { return http.Header{} }
func (unread) WriteHeader(int)     {}
func (unread) Flush()              {}

func (s served) askAndNeverRead(count int) (returned <-chan struct{}) {
	near, far := net.Pipe()
	s.t.Cleanup(func() { _ = far.Close() })
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.generate(unread{near}, httptest.NewRequest("POST", "/generate", strings.NewReader(question("slow", count))))
	}()
	return done
}

func TestAClientThatDoesNotReadHoldsUpNobody(t *testing.T) {
	inEachMode(t, "-rows 1 -write-timeout 1m", func(t *testing.T, s served) {
		returned := s.askAndNeverRead(50)
		rig.Eventually(t, "its tokens to be generated", func() bool { return s.tokens.Load() == 50 })
		assert.Equal(t, whole("b", 5), s.ask("b", 5)().body)
		select {
		case <-returned:
			t.Error("the slow client was dropped before the write timeout")
		default:
		}
	})
	rig.Receive(t, start(t, "-write-timeout 5ms").askAndNeverRead(50))
}

func TestAStallTurnsHealthBadUntilTheStreamMoves(t *testing.T) {
	inEachMode(t, "-stall-after 20ms", func(t *testing.T, s served) {
		assert.Equal(t, "[]\n", s.get("/debug/pending").body)
		release := s.hold()
		held := s.ask("a", 1)
		want := map[string]string{modeReactor: `"code":"stalled"`, modeSync: `"code":"stuck"`}[s.mode]
		rig.Eventually(t, "/healthz to turn bad", func() bool {
			a := s.get("/healthz")
			return a.status == 503 && strings.Contains(a.body, want)
		})
		assert.Equal(t, 503, s.ask("b", 1)().status)
		if s.mode == modeReactor {
			assert.Contains(t, s.get("/debug/pending").body, `"point":"decode","stream":1,"waits":1`)
		}
		release()
		assert.Equal(t, whole("a", 1), held().body)
		rig.Eventually(t, "/healthz to recover", func() bool { return s.get("/healthz").status == 200 })
	})
}

func TestAStallPastTheLimitEndsItsRequests(t *testing.T) {
	inEachMode(t, "-stall-limit 30ms", func(t *testing.T, s served) {
		s.hold()
		assertRefused(t, s.ask("a", 1)(), 503, gpuring.ErrDeviceLost, "stream 1")
		assert.ErrorIs(t, s.dev.Err(), gpuring.ErrStalled)
	})
}

func TestAFaultReachesRunningQueuedAndLaterClients(t *testing.T) {
	inEachMode(t, "-rows 1 -fault-after 5", func(t *testing.T, s served) {
		release := s.hold()
		running := s.ask("a", 100)
		s.awaitInFlight(1)
		queued := s.ask("b", 100)
		s.awaitInFlight(2)
		release()

		// The fault may overtake the token of the step before it.
		tokens, last, _ := strings.Cut(running().body, `{"code":"device_lost"`)
		assert.Contains(t, []string{tokenLines("a", 4), tokenLines("a", 5)}, tokens)
		assert.Contains(t, last, "ILLEGAL_ADDRESS")
		for _, a := range []answer{queued(), s.ask("c", 1)(), s.get("/healthz")} {
			assertRefused(t, a, 503, gpuring.ErrDeviceLost, "ILLEGAL_ADDRESS")
		}
		assert.Contains(t, s.get("/metrics").body, `gpuring_device_health{device="sim:0",state="lost"} 1`)
		s.stop()
		assert.ErrorIs(t, s.wait(), gpuring.ErrDeviceLost)
	})
}

func TestAStopLetsRunningRequestsFinish(t *testing.T) {
	inEachMode(t, "", func(t *testing.T, s served) {
		release := s.hold()
		running := s.ask("a", 20)
		s.awaitInFlight(1)
		s.stop()
		rig.Eventually(t, "the listener to close", func() bool { return s.get("/healthz").status == 0 })
		release()
		assert.Equal(t, whole("a", 20), running().body)
		assert.NoError(t, s.wait())
	})
}

func TestAStopEndsWhatOutlastsTheGrace(t *testing.T) {
	inEachMode(t, "-grace 10ms -step-base 10ms", func(t *testing.T, s served) {
		running := s.ask("a", model.MaxTokens)
		s.awaitInFlight(1)
		s.stop()
		assert.Contains(t, running().body, `{"code":"closed"`)
		assert.NoError(t, s.wait())
	})
}
