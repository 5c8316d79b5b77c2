"""The plan, the rules that derive it, and the user's changes to it."""
