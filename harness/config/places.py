from moehunt.harness.config.table import upwards as upwards
