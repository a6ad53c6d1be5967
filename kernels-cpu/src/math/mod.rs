//! Functions of single elements that the standard library lacks, or has in a form that does not
//! vectorise or that overflows too early.

pub mod complex;
pub mod single;
pub mod wide;
