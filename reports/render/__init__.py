"""One run as text, JUnit and HTML."""
