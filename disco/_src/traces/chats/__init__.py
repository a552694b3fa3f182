"""Reads chats in the formats that people have."""
