"""`qmoe serve`: a model behind the HTTP APIs of OpenAI and Anthropic."""
