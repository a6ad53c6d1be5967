//! The whole promotion table, written out.

use cantus_runtime::DType;

/// The first row also names the columns, since `bool` promotes to anything.
const TABLE: &str = "
    bool u8   u16  u32  u64  i8   i16  i32  i64  f16  bf16 f32  f64  c64  c128
    u8   u8   u16  u32  u64  i16  i16  i32  i64  f16  bf16 f32  f64  c64  c128
    u16  u16  u16  u32  u64  i32  i32  i32  i64  f16  bf16 f32  f64  c64  c128
    u32  u32  u32  u32  u64  i64  i64  i64  i64  f16  bf16 f32  f64  c64  c128
    u64  u64  u64  u64  u64  i64  i64  i64  i64  f16  bf16 f32  f64  c64  c128
    i8   i16  i32  i64  i64  i8   i16  i32  i64  f16  bf16 f32  f64  c64  c128
    i16  i16  i32  i64  i64  i16  i16  i32  i64  f16  bf16 f32  f64  c64  c128
    i32  i32  i32  i64  i64  i32  i32  i32  i64  f16  bf16 f32  f64  c64  c128
    i64  i64  i64  i64  i64  i64  i64  i64  i64  f16  bf16 f32  f64  c64  c128
    f16  f16  f16  f16  f16  f16  f16  f16  f16  f16  f32  f32  f64  c64  c128
    bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 bf16 f32  bf16 f32  f64  c64  c128
    f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f32  f64  c64  c128
    f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  f64  c128 c128
    c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c64  c128 c64  c128
    c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128 c128";

#[test]
fn every_pair_promotes_as_the_table_says() {
    let mut table = TABLE.split_whitespace().map(|name| name.parse::<DType>().unwrap());
    for &a in DType::ALL {
        for &b in DType::ALL {
            assert_eq!(Some(a.promote(b)), table.next(), "{a} with {b}");
        }
    }
    assert_eq!(table.next(), None);
}
