"""The results that hold quantized bytes, with what is needed to read them."""
