"""`qmoe run`: prompts from the terminal, and answers to it."""
