"""keyrow inside other libraries. Each module imports its library; nothing else imports these."""
