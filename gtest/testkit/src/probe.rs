//! Checks declarations against the installed C headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::skip;

const PRELUDE: &str = r#"
#include <stddef.h>
#include <stdio.h>
#define VALUE(x) printf("%llu\n", (unsigned long long)(x))
#define MEMBER(type, path) __typeof__(((struct type *)0)->path)
#define TYPE(c, name) typedef c name##_t; VALUE(sizeof(name##_t))
#define ALIGN(name) VALUE(_Alignof(name##_t))
#define OFFSET(name, field) VALUE(offsetof(name##_t, field))
#define WIDTH(name, field) VALUE(sizeof(((name##_t *)0)->field))
"#;

/// Compiles `source` after `#include <header>` into `executable`, runs it and returns its output.
///
/// Returns `None`, after [`skip`], if the header is not installed.
pub fn run_c(header: &str, source: &str, executable: &Path) -> Option<String> {
    run_c_in(None, header, source, executable)
}

fn run_c_in(
    headers: Option<&Path>,
    header: &str,
    source: &str,
    executable: &Path,
) -> Option<String> {
    let cc = || {
        let mut cc = Command::new("cc");
        cc.envs(headers.map(|it| ("CPATH", it)));
        cc
    };
    let include = format!("#include <{header}>\n");
    if compile(&include, cc().arg("-fsyntax-only")).is_err() {
        skip(format_args!(
            "<{header}> is missing; install its -dev package"
        ));
        return None;
    }
    if let Err(errors) = compile(&(include + source), cc().arg("-o").arg(executable)) {
        panic!("the C probe does not compile:\n{errors}");
    }
    let output = Command::new(executable).output().expect("run the C probe");
    assert!(
        output.status.success(),
        "the C probe failed: {}",
        output.status
    );
    Some(String::from_utf8(output.stdout).expect("the C probe prints text"))
}

fn compile(source: &str, cc: &mut Command) -> Result<(), String> {
    let cc = cc
        .args(["-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = cc.spawn().map_err(|error| error.to_string())?;
    // If the compiler stops reading, its messages say why.
    let _ = child
        .stdin
        .take()
        .expect("piped")
        .write_all(source.as_bytes());
    let output = child
        .wait_with_output()
        .map_err(|error| error.to_string())?;
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

/// Asserts that the C compiler agrees with every fact, given `header`. A fact is a C expression and
/// the value that our declarations take it to have.
pub fn assert_facts(header: &str, facts: &[&[(&str, u64)]], executable: &Path) {
    assert_facts_in(None, header, facts, executable);
}

/// Like [`assert_facts`], and looks in `headers` first.
pub fn assert_facts_in(
    headers: Option<&Path>,
    header: &str,
    facts: &[&[(&str, u64)]],
    executable: &Path,
) {
    let facts = facts.concat();
    let mut source = format!("{PRELUDE}int main(void) {{\n");
    for (expression, _) in &facts {
        writeln!(source, "{expression};").expect("writing to a string");
    }
    source.push_str("return 0; }\n");
    let Some(output) = run_c_in(headers, header, &source, executable) else {
        return;
    };
    assert_eq!(output.lines().count(), facts.len());
    let wrong: Vec<_> = (facts.iter().zip(output.lines()))
        .filter(|((_, ours), theirs)| ours.to_string() != *theirs)
        .map(|((expression, ours), theirs)| format!("{expression} is {theirs}, not {ours}"))
        .collect();
    assert!(
        wrong.is_empty(),
        "declarations differ from <{header}>:\n{}",
        wrong.join("\n")
    );
}
