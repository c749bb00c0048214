//! Packs survive a round trip, and every damaged one is refused.

use warpcell_pack::{Entry, Kind, Pack, interface_hash};

fn sample() -> Pack {
    let entry = |name: &str, code: &[u8]| Entry {
        name: name.into(),
        defines: [("DIM".into(), 128), ("BIAS".into(), -1)].into(),
        interface: u64::MAX - 1,
        code: code.into(),
    };
    let kernels = vec![entry("first", b"\x7fELF one"), entry("second", b"\x7fELF and two")];
    Pack { cuda: (12, 4), sm: 90, target: "sm_90a".into(), kind: Kind::Cubin, kernels }
}

fn refusal(bytes: &[u8]) -> String {
    Pack::from_bytes(bytes).unwrap_err().to_string()
}

#[test]
fn round_trip() {
    let pack = Pack::from_bytes(&sample().to_bytes()).unwrap();
    assert_eq!(pack, sample());
    assert_eq!(pack.name(), "cuda124-sm90");
    assert_eq!(pack.kernel("second").unwrap().code, b"\x7fELF and two");
}

#[test]
fn every_truncation_and_bit_flip_is_refused() {
    let bytes = sample().to_bytes();
    for at in 0..bytes.len() {
        assert!(Pack::from_bytes(&bytes[..at]).is_err(), "cut at {at}");
        for bit in 0..8 {
            let mut altered = bytes.clone();
            altered[at] ^= 1 << bit;
            assert!(Pack::from_bytes(&altered).is_err(), "bit {bit} of byte {at}");
        }
    }
}

#[test]
fn refusals_name_the_cause() {
    assert!(refusal(b"PK\x03\x04").contains("not a warpcell kernel pack"));
    let mut newer = sample().to_bytes();
    newer[8] = 2;
    assert!(refusal(&newer).contains("format 2"));
    assert!(refusal(&Pack { kind: Kind::Ptx, ..sample() }.to_bytes()).contains("is not Ptx"));
    let mut twins = sample();
    twins.kernels[1].name = "first".into();
    assert!(refusal(&twins.to_bytes()).contains("repeated kernel name"));
    assert!(Pack::read("absent.pack".as_ref()).unwrap_err().to_string().starts_with("absent.pack: "));
}

#[test]
fn an_index_that_lies_is_refused() {
    let bytes = sample().to_bytes();
    for lengths in ["[8,99]", "[8,11]", "[20]  "] {
        let body = String::from_utf8(bytes[24..].to_vec()).unwrap().replace("[8,12]", lengths);
        let checksum = crc32fast::hash(body.as_bytes()).to_le_bytes();
        let forged = [&bytes[..12], &checksum, &bytes[16..24], body.as_bytes()].concat();
        assert!(!refusal(&forged).contains("checksum"), "{lengths}");
    }
}

#[test]
fn the_interface_hash_is_fnv1a_without_carriage_returns() {
    assert_eq!(interface_hash(b"foobar"), 0x8594_4171_f739_67e8);
    assert_eq!(interface_hash(b"a\r\nb"), interface_hash(b"a\nb"));
}
