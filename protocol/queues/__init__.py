"""YuniKorn's queues.yaml: `schema` is the file, `load` checks it, `config` is the result."""
