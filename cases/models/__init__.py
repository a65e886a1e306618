"""One model's layer as the subject of a hunt or a benchmark. No torch."""
