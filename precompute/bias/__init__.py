"""The fixed-bias study: its puzzles, how they are asked, and how the replies are read."""
