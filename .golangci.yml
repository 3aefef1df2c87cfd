version: "2"
linters:
  default: standard
  enable:
    - errorlint
    - forbidigo
    - misspell
    - unconvert
    - unparam
    - wastedassign
  settings:
    forbidigo:
      forbid:
        - pattern: ^testing\.AllocsPerRun$
          msg: use allocs.Warm, which neither counts first uses nor rounds down
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
