"""The routes that programs call, and the document that describes them."""
