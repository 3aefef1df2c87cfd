package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/metrics"
)

const (
	maxBody       = 64 << 10
	defaultTokens = 16
)

func (e *engine) routes() http.Handler {
	counter := func(name, help string, read func() uint64) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return float64(read()) })
	}
	answers := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "server_requests_total", Help: "Answers of /generate, by status."}, []string{"code"})
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		metrics.Reactor("server", e.dev.Reactor()),
		metrics.Device("", e.dev),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		answers,
		counter("server_steps_total", "Steps launched.", e.steps.Load),
		counter("server_tokens_total", "Tokens generated.", e.tokens.Load),
		counter("server_cancelled_total", "Requests dropped because the client had gone.", e.cancelled.Load),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "server_requests_in_flight", Help: "Requests in a batch, or waiting for one."},
			func() float64 { return float64(e.inFlight()) }),
	)

	mux := http.NewServeMux()
	mux.Handle("POST /generate", promhttp.InstrumentHandlerCounter(answers, http.HandlerFunc(e.generate)))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", e.healthz)
	mux.HandleFunc("GET /debug/pending", e.pending)
	return mux
}

// generate streams one JSON object a line: tokens, and then done or an error.
// The status waits for the first token, so that an early failure is a 503.
func (e *engine) generate(w http.ResponseWriter, req *http.Request) {
	prompt, count, err := parse(http.MaxBytesReader(w, req.Body, maxBody))
	if errors.As(err, new(*http.MaxBytesError)) {
		refuse(w, http.StatusRequestEntityTooLarge, fmt.Errorf("%w: the body is over %d bytes", gpuring.ErrLimit, maxBody))
		return
	} else if err != nil {
		refuse(w, http.StatusBadRequest, fmt.Errorf("%w: %w", gpuring.ErrInvalid, err))
		return
	}
	tokens, err := e.submit(req.Context(), prompt, count)
	if err != nil {
		refuse(w, http.StatusServiceUnavailable, err)
		return
	}

	w.Header().Set("Content-Type", "application/x-ndjson")
	control := http.NewResponseController(w)
	var line []byte
	for sent := 0; ; sent++ {
		token, more, err := e.next(req, tokens)
		// Returning ends the request's context, which takes it out of its batch. So a
		// client that stops reading holds this goroutine until the deadline, and no more.
		_ = control.SetWriteDeadline(time.Now().Add(e.writeTimeout))
		switch {
		case req.Context().Err() != nil:
			return
		case err != nil && sent == 0:
			refuse(w, http.StatusServiceUnavailable, err)
			return
		case err != nil:
			_ = json.NewEncoder(w).Encode(failure(err))
			return
		case !more:
			_, _ = io.WriteString(w, `{"done":true}`+"\n")
			return
		}
		line = append(strconv.AppendUint(append(line[:0], `{"token":`...), uint64(token), 10), "}\n"...)
		// A handler that has fallen behind catches up in one write.
		if _, err := w.Write(line); err != nil || len(tokens) == 0 && control.Flush() != nil {
			return
		}
	}
}

// next waits for a token or the end. Tokens that came before a failure go
// out before it.
func (e *engine) next(req *http.Request, tokens <-chan uint32) (token uint32, more bool, err error) {
	select {
	case token, more = <-tokens:
		return token, more, nil
	case <-req.Context().Done():
		return 0, false, req.Context().Err()
	case <-e.dev.Done():
	}
	select {
	case token, more = <-tokens:
		return token, more, nil
	default:
		return 0, false, e.dev.Err()
	}
}

func parse(body io.Reader) (prompt string, tokens int, err error) {
	const example = `such as {"prompt": "hello", "max_tokens": 8}`
	text, err := io.ReadAll(body)
	if err != nil {
		return "", 0, fmt.Errorf("the body cannot be read: %w", err)
	}
	if !utf8.Valid(text) {
		return "", 0, errors.New("the body is not UTF-8")
	}
	fields := struct {
		Prompt    string `json:"prompt"`
		MaxTokens int    `json:"max_tokens"`
	}{MaxTokens: defaultTokens}
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(text, []byte("\ufeff"))))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&fields); err != nil {
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
			return "", 0, fmt.Errorf("%s cannot be a JSON %s: send an object %s", wrong.Field, wrong.Value, example)
		} else if ok || errors.Is(err, io.EOF) {
			return "", 0, errors.New("the body must be a JSON object " + example)
		}
		return "", 0, fmt.Errorf("the body must be a JSON object %s: %w", example, err)
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return "", 0, errors.New("the body goes on after its JSON object")
	}
	if fields.Prompt == "" {
		return "", 0, errors.New("prompt is missing or empty")
	}
	if fields.MaxTokens < 1 || fields.MaxTokens > model.MaxTokens {
		return "", 0, fmt.Errorf("max_tokens is %d, and must be from 1 to %d", fields.MaxTokens, model.MaxTokens)
	}
	return fields.Prompt, fields.MaxTokens, nil
}

func (e *engine) healthz(w http.ResponseWriter, _ *http.Request) {
	if err := e.dev.Health().Err; err != nil {
		refuse(w, http.StatusServiceUnavailable, err)
		return
	}
	reply(w, http.StatusOK, map[string]string{"status": "ok", "device": e.dev.String(), "backend": e.dev.Reactor().Backend()})
}

func (e *engine) pending(w http.ResponseWriter, _ *http.Request) {
	rows := []map[string]any{}
	for _, p := range e.dev.Pending() {
		rows = append(rows, map[string]any{"stream": p.Stream, "point": p.Point, "waits": p.Waits, "oldest_seconds": p.OldestWait.Seconds()})
	}
	reply(w, http.StatusOK, rows)
}

func failure(err error) map[string]string {
	return map[string]string{"code": gpuring.CodeOf(err).Name(), "error": err.Error()}
}

func refuse(w http.ResponseWriter, status int, err error) {
	if status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	reply(w, status, failure(err))
}

// reply sends JSON, which a browser must not take for anything else: an error
// can quote the request.
func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // only a client that has gone makes this fail
}
