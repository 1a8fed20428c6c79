"""What has happened in a partition: events, counts and trace spans. No decision uses them."""
