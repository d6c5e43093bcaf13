"""What both vendors share: the general tile kernel, launching and device memory."""
