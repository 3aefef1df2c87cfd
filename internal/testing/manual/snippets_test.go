package manual

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// goChecker type-checks a whole program as it stands, and any other snippet as the body
// of a function after the prelude. Such a fragment may leave its variables unused.
func goChecker(t *testing.T) func(snippet) error {
	prelude, err := os.ReadFile("testdata/prelude.go")
	require.NoError(t, err)
	list, err := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "./testdata").Output()
	require.NoError(t, err)
	exports := map[string]string{}
	for line := range strings.Lines(string(list)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[path] = file
	}
	files := token.NewFileSet()
	imports := importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) {
		if exports[path] == "" {
			return nil, errors.New("testdata/prelude.go does not import it")
		}
		return os.Open(exports[path])
	})
	return func(s snippet) (faults error) {
		source, whole := fmt.Sprintf("//line %s:%d\n%s", s.page, s.line, s.code), strings.HasPrefix(s.code, "package ")
		if !whole {
			source = fmt.Sprintf("%s\nfunc _() error {\n%s\nreturn nil\n}", prelude, source)
		}
		file, err := parser.ParseFile(files, "", source, 0)
		if err != nil {
			return err
		}
		config := types.Config{Importer: imports, Error: func(err error) {
			if whole || !strings.Contains(err.Error(), "declared and not used") {
				faults = errors.Join(faults, err)
			}
		}}
		_, _ = config.Check("snippet", files, []*ast.File{file}, nil) // Error has had them all
		return faults
	}
}

func checkC(s snippet) error {
	return run(fmt.Sprintf("int snippet(void) {\n#line %d %q\n%sreturn 0;\n}\n", s.line, s.page, s.code),
		"cc", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-Wno-unused", "-I", root+"/capi", "-include", "testdata/prelude.h", "-xc", "-")
}

// pythonChecker finds the interpreter first, since python3 may be a slow wrapper.
func pythonChecker(t *testing.T) func(snippet) error {
	python, err := exec.Command("python3", "-c", "import sys; print(sys.executable, end='')").Output()
	if errors.Is(err, exec.ErrNotFound) {
		t.Skip("needs python3")
	}
	require.NoError(t, err)
	return func(s snippet) error {
		return run(strings.Repeat("\n", s.line-1)+s.code, "env", "PYTHONPATH="+root+"/python", string(python), "-B", "testdata/check.py", s.page)
	}
}

func run(input string, command ...string) error {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin = strings.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

func TestSnippetsFitTheAPI(t *testing.T) {
	pages := tracked(t)
	for _, language := range []struct {
		name    string
		checker func(*testing.T) func(snippet) error
		wrong   map[string]string // code, and what its error names
	}{
		{"go", goChecker, map[string]string{
			"s.Synchronize(ctx)": "Synchronize", "s.Sync()": "arguments", "package main\nfunc main() { x := 1 }": "not used",
		}},
		{"c", func(*testing.T) func(snippet) error { return checkC }, map[string]string{
			"gpuring_synch(stream);": "gpuring_synch", "gpuring_sync();": "arguments",
		}},
		{"python", pythonChecker, map[string]string{
			"gpuring.sync(s)": "'sync'", "gpuring.synchronize(s, deadline=1)": "deadline", "for": "SyntaxError",
		}},
	} {
		t.Run(language.name, func(t *testing.T) {
			check, checked := language.checker(t), 0
			for code, named := range language.wrong {
				assert.ErrorContains(t, check(snippet{page: "wrong.md", line: 1, code: code + "\n"}), named)
			}
			for _, p := range pages {
				for _, s := range p.snippets {
					if s.language != language.name {
						continue
					}
					checked++
					if err := check(s); err != nil {
						t.Errorf("%s:%d: %v", s.page, s.line, err)
					}
				}
			}
			assert.Positive(t, checked)
		})
	}
}
