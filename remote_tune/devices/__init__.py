"""What a device is and can do: its report, Mali generations, CPU cores and profiles."""
