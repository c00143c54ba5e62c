"""One reader for each kind of file that `--inputs` takes."""
