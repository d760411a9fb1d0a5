"""What it takes to judge a graph at every position, and to show that such a test can fail."""
