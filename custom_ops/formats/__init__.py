"""Weight formats, and the quantizer that produces them."""
