"""What each route does with its body. `serve.app` has the table."""
