"""`report`: one page, and its export, from many runs."""
