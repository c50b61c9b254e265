//! The listing and the reference page.

use proptest::prelude::*;

use crate::*;

#[test]
fn the_listing_has_values_sources_overrides_and_ignored_names() {
    let mut config = env(&[("UCX_RC_VERBS_SEG_SIZE", "1k"), ("UCX_RNDV\n", "1")]);
    let expected = r"UCRUX_WARN_UNUSED_ENV_VARS=y                 # default
UCRUX_LOG_FILE=                              # default
UCRUX_IB_TX_QUEUE_LEN=256                    # default
UCRUX_DC_MLX5_TX_QUEUE_LEN=128               # default
UCRUX_IB_SEG_SIZE=8256                       # default
UCRUX_RC_VERBS_SEG_SIZE=1k                   # environment: UCX_RC_VERBS_SEG_SIZE
UCRUX_DC_MLX5_NUM_DCI=1                      # program: DC_NUM_DCI
UCRUX_DC_MLX5_TX_POLICY=dcs                  # default
UCRUX_DC_MLX5_TIMEOUT=5s                     # default

# Set for UCX, and ignored here:
#   UCX_RNDV\n
";
    let description = config.set("DC_NUM_DCI", 1).describe(GROUPS);
    assert_eq!(description.to_text(), expected);
    assert_says(
        description.to_documented_text(),
        "\n\n# Sharing.\n# Type: one of dcs/lifo, rand\n# Default: dcs\nUCRUX_DC_MLX5_TX_POLICY=",
    );
}

#[test]
fn the_reference_lists_an_inherited_setting_once() {
    let page = ucrux_config::markdown(GROUPS);
    assert_eq!(page.matches("TX_QUEUE_LEN").count(), 1);
    assert_says(
        &page,
        r"| `LOG_FILE` | empty | text | Where logs go: a path \| nothing. |",
    );
    assert_says(
        &page,
        "## InfiniBand\n\nFor every verbs transport.\n\n\
         Also accepted under `DC_MLX5_`, `DC_`, `RC_`, `RC_VERBS_`.\n\n",
    );
    assert_says(
        &page,
        "| `IB_TX_QUEUE_LEN` | `256`; `128` under `DC_MLX5_` | an integer: a power of two |",
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_listing_loads_again_as_the_same_settings(
        log_file in r#"(?s)(.|["'\\ #;\n\r\x00\x1b\u{fffd}]){0,12}"#,
        lens in prop::collection::vec(("(UCRUX_|UCX_|)(IB|RC|DC|DC_MLX5|RC_VERBS)", 5..10_u32), 0..4),
    ) {
        let lens = lens.iter().map(|(p, n)| (format!("{p}_TX_QUEUE_LEN"), (1 << n).to_string()));
        let config = Config::from_vars(lens.chain([("UCX_LOG_FILE".into(), log_file)])).unwrap();
        let read = |c: &Config| format!("{:?}", (c.read::<General>(), c.read::<DcIb>(), c.read::<VerbsIb>()));
        let description = config.describe(GROUPS);
        for text in [description.to_text(), description.to_documented_text()] {
            prop_assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
            let loaded = with_file(text, &[]).unwrap();
            prop_assert_eq!(read(&loaded), read(&config));
            prop_assert!(warnings(&loaded).is_empty());
        }
    }
}
