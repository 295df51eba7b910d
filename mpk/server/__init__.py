"""`mpk serve`: OpenAI's API over HTTP."""
