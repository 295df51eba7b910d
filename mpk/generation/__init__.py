"""Between text and tokens: prompts, chats and replies."""
