//! The order of the crates, as `docs/architecture.md` gives it.

use std::process::Command;

/// The facade's folder is the root.
const FOLDERS: [&str; 12] = [
    "config",
    "ucs",
    "uct",
    "transports",
    "softnic",
    "ucp",
    "async",
    "",
    "bindings",
    "bench",
    "cli",
    "gtest",
];

#[test]
fn dependencies_point_one_way() {
    let root = env!("CARGO_MANIFEST_DIR").strip_suffix("/gtest").unwrap();
    let arguments =
        "tree --frozen --workspace --edges normal,build --depth 1 --no-dedupe --prefix depth";
    let mut cargo = Command::new(env!("CARGO"));
    let tree = ucrux_testkit::output(cargo.args(arguments.split(' ')).current_dir(root));
    let place = |folder| FOLDERS.iter().position(|it| *it == folder).expect(folder);

    let (mut user, mut edges) = (("", ""), 0);
    for line in tree.lines() {
        let Some((package, path)) = line.split_once(root) else {
            continue;
        };
        let folder = path
            .trim_start_matches('/')
            .split(['/', ')'])
            .next()
            .unwrap();
        if line.starts_with('0') {
            user = (package, folder);
            continue;
        }
        edges += 1;
        let is_allowed = place(folder) <= place(user.1)
            && !matches!(
                (user.1, folder),
                ("ucp" | "async", "transports" | "softnic")
            );
        assert!(is_allowed, "{} depends on {package}", user.0);
    }
    assert!(edges > FOLDERS.len(), "{tree}");
}
