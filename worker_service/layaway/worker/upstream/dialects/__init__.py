"""How each kind of upstream is asked, and how its answers are read."""
