package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/reactor"
)

// loopback returns a TCP listener on a free port, and a client whose connection
// waits in its backlog.
func loopback(r *reactor.Reactor) (listener, client *reactor.Descriptor, err error) {
	listening, err1 := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	calling, err2 := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	listener, client = r.Own(listening), r.Own(calling)
	if err = errors.Join(err1, err2); err == nil {
		err = connect(listening, calling)
	}
	if err != nil {
		listener.Close()
		client.Close()
		return nil, nil, fmt.Errorf("opening a loopback socket: %w", err)
	}
	return listener, client, nil
}

func connect(listener, client int) error {
	if err := unix.Bind(listener, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}); err != nil {
		return err
	}
	if err := unix.Listen(listener, 1); err != nil {
		return err
	}
	addr, err := unix.Getsockname(listener)
	if err != nil {
		return err
	}
	return unix.Connect(client, addr)
}

// finish awaits an operation. A task that is told to end does not end the
// operation with it, so that is cancelled here, and awaited until its buffer is free.
func finish(t *fill.Task, op *reactor.IO) (int, error) {
	if err := t.Await(op.Op()); err != nil {
		op.Cancel()
		_ = t.Await(fill.WithoutCancel(op.Op()))
		return 0, err
	}
	return op.Result()
}

// serve echoes one connection until the client has no more to say.
func (d *demo) serve(t *fill.Task, listener *reactor.Descriptor) error {
	fd, err := finish(t, listener.Accept())
	if err != nil {
		return err
	}
	conn := d.r.Own(fd)
	defer conn.Close()
	buf, total := make([]byte, 256), 0
	for {
		n, err := finish(t, conn.Read(buf))
		if errors.Is(err, io.EOF) {
			d.report("server: %d bytes echoed", total)
			return nil
		}
		if err == nil {
			_, err = finish(t, conn.Write(buf[:n]))
		}
		if err != nil {
			return err
		}
		total += n
	}
}

// call sends a message each millisecond, and checks its echo.
func (d *demo) call(t *fill.Task, conn *reactor.Descriptor) error {
	for i := range messages {
		sent := fmt.Appendf(nil, "token %03d\n", i)
		if _, err := finish(t, conn.Write(sent)); err != nil {
			return err
		}
		echo := make([]byte, len(sent))
		for rest := echo; len(rest) > 0; {
			n, err := finish(t, conn.Read(rest))
			if err != nil {
				return err
			}
			rest = rest[n:]
		}
		if !bytes.Equal(echo, sent) {
			return fmt.Errorf("sent %q, and got %q back", sent, echo)
		}
		if err := t.Await(d.r.After(time.Millisecond)); err != nil {
			return err
		}
	}
	d.report("client: %d messages came back", messages)
	return t.Await(conn.Close())
}
