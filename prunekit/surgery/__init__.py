"""The one place that slices tensors and resets sizes, all or nothing."""
