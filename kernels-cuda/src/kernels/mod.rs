//! Turns each primitive into launches.
