// Package manual checks README.md and docs/: that their snippets fit the API, and that
// their links lead somewhere. A snippet's free names are declared in testdata/prelude.*.
package manual

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

const root = "../../.."

type page struct {
	name           string
	anchors, links []string
	snippets       []snippet
}

type snippet struct {
	page, language, code string
	line                 int
}

var notInAnchors = regexp.MustCompile(`[^\pL\pN_ -]`) // as on GitHub

func read(t *testing.T, tree fs.FS, name string) page {
	source, err := fs.ReadFile(tree, name)
	require.NoError(t, err)
	p := page{name: name}
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	require.NoError(t, ast.Walk(document, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.Heading:
			title := notInAnchors.ReplaceAllString(string(node.Lines().Value(source)), "")
			p.anchors = append(p.anchors, strings.ReplaceAll(strings.ToLower(title), " ", "-"))
		case *ast.Link:
			p.links = append(p.links, string(node.Destination))
		case *ast.Image:
			p.links = append(p.links, string(node.Destination))
		case *ast.FencedCodeBlock:
			line := strings.Count(string(source[:node.Pos()]), "\n") + 2
			p.snippets = append(p.snippets, snippet{name, string(node.Language(source)), string(node.Lines().Value(source)), line})
		}
		return ast.WalkContinue, nil
	}))
	return p
}

// tracked returns the pages of the repository.
func tracked(t *testing.T) (pages []page) {
	for _, name := range git(t, "ls-files", "--cached", "--others", "--exclude-standard", "*.md") {
		pages = append(pages, read(t, os.DirFS(root), name))
	}
	require.True(t, slices.ContainsFunc(pages, func(p page) bool { return p.name == "README.md" }))
	return pages
}

func git(t *testing.T, args ...string) []string {
	out, err := exec.Command("git", append([]string{"-C", root}, args...)...).Output()
	require.NoError(t, err)
	return strings.Fields(string(out))
}

// follow fails if a relative link on the page from leads to no file, or to no heading.
func follow(t *testing.T, tree fs.FS, from, link string) error {
	if strings.Contains(link, "://") {
		return nil
	}
	file, anchor, anchored := strings.Cut(link, "#")
	target := from
	if file != "" {
		target = path.Join(path.Dir(from), file)
	}
	if _, err := fs.Stat(tree, target); err != nil {
		return err
	}
	if anchored && !slices.Contains(read(t, tree, target).anchors, anchor) {
		return fmt.Errorf("%s has no heading #%s", target, anchor)
	}
	return nil
}

func TestLinksLeadSomewhere(t *testing.T) {
	tree := os.DirFS(root)
	for _, p := range tracked(t) {
		for _, link := range p.links {
			if err := follow(t, tree, p.name, link); err != nil {
				t.Errorf("%s: %v", p.name, err)
			}
		}
	}
	for _, mention := range git(t, "grep", "-IoE", `docs/[a-z]+\.md(#[a-z0-9_-]+)?`, "--", ":!*.md") {
		file, link, _ := strings.Cut(mention, ":")
		if err := follow(t, tree, "README.md", link); err != nil {
			t.Errorf("%s: %v", file, err)
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	tree := fstest.MapFS{"in/a.md": {Data: []byte("# `io_uring`, too\n\n" +
		"[good](#io_uring-too) [good](../in/a.md) [bad](#io-uring-too) ![bad](b.svg)\n\n| [bad](a.md#b) |\n|---|\n")}}
	broken := slices.DeleteFunc(read(t, tree, "in/a.md").links, func(link string) bool { return follow(t, tree, "in/a.md", link) == nil })
	assert.Equal(t, []string{"#io-uring-too", "b.svg", "a.md#b"}, broken)
}
