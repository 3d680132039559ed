"""All that draws. It is handed numbers and words, and knows nothing of results or circuits."""
