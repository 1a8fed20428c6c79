"""Questions about a partition. Answering one changes nothing."""
