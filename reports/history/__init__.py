"""The run folders as a history: nights, series, their steps, and the page that shows them."""
