"""The web pages: plain HTML from templates, under the same tokens as the API."""
