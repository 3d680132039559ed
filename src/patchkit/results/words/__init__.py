"""What ran, in words: for titles, displays and the methods paragraph. All is written from `info`."""
