"""What several parts share. It imports none of them."""
