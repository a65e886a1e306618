from moehunt.harness.config.table import known_from as known_from
