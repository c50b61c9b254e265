//! Each program in `cases/` must fail to compile, with the errors in its `.stderr` file.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
