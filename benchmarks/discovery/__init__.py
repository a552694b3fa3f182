"""What a discovery from nothing gains from more work, more environments, and each of its parts."""
