"""What is sold: apps, the runners that serve them, and those runners' capacity and health."""
