"""Each API translates its requests to an `InferenceRequest`, and the replies to its own format."""
