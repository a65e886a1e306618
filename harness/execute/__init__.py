"""What runs inside a worker: its loop, and the handler of each kind of job."""
