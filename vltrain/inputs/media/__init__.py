"""Loading images, videos and precomputed features."""
