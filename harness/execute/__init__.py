"""What runs inside a worker: its loop, and a handler for each kind of job."""
