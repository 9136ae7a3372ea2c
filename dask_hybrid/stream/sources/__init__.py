"""What a stream can read, each as pieces and the steps that follow them."""
