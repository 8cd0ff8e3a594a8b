//! Placements and layouts of MIG profiles.

use kerf_api::{Placement, SliceMask};
use kerf_fixtures::gpus::{build_h100_mig, build_rtx_pro_mig};

#[test]
fn publish_order_keeps_the_first_half_free_for_a_large_profile() {
    let order = build_h100_mig().list_placements_in_publish_order();
    let list_starts = |id| {
        Vec::from_iter(
            order
                .iter()
                .filter(|placement| placement.profile == id)
                .map(|placement| placement.start),
        )
    };
    assert_eq!(
        (
            &list_starts(19)[..3],
            list_starts(14)[0],
            list_starts(9)[0],
            order.len()
        ),
        (&[6, 5, 4][..], 4, 4, 25)
    );
    assert_eq!(
        (order[0].profile, order[7].profile, order[24].profile),
        (19, 20, 0)
    );
}

#[test]
fn only_one_partition_can_have_the_media_engines() {
    let mig = build_h100_mig();
    let get_mask = |profile, start| mig.get_slice_mask(Placement { profile, start });
    assert!(
        get_mask(20, 0).overlaps(get_mask(20, 5))
            && !get_mask(20, 0).overlaps(get_mask(19, 5))
            && !get_mask(20, 5).overlaps(get_mask(5, 0))
    );
}

#[test]
fn find_layout_accepts_profiles_in_any_order() {
    let mig = build_h100_mig();
    let find_layout = |indices: &[usize]| {
        mig.find_layout(
            &Vec::from_iter(indices.iter().map(|index| &mig.profiles[*index])),
            SliceMask(0),
        )
    };
    assert!(
        find_layout(&[0, 3, 5]).is_some()
            && find_layout(&[4, 5]).is_some()
            && find_layout(&[0; 8]).is_none()
    );
}

#[test]
fn all_media_profile_coexists_only_with_no_media_profiles() {
    let mig = build_rtx_pro_mig();
    let all_media = mig.get_slice_mask(Placement {
        profile: 65,
        start: 0,
    });
    let compatible = mig.list_placements().filter(|placement| {
        let other = mig.get_slice_mask(*placement);
        assert_eq!(other.overlaps(all_media), all_media.overlaps(other));
        !other.overlaps(all_media)
    });
    assert_eq!(
        Vec::from_iter(compatible.map(|placement| (placement.profile, placement.start))),
        [(67, 3), (67, 6), (67, 9), (66, 6)]
    );
}

#[test]
fn plain_and_graphics_profiles_coexist() {
    let mig = build_rtx_pro_mig();
    let profiles = [0, 1, 2, 4].map(|index| &mig.profiles[index]);
    assert_eq!(
        mig.find_layout(&profiles, SliceMask(0))
            .map(|layout| layout.len()),
        Some(4)
    );
}

#[test]
fn plain_profile_is_published_before_its_variants() {
    let order = build_rtx_pro_mig().list_placements_in_publish_order();
    let mut profile_ids = Vec::from_iter(order.iter().map(|placement| placement.profile));
    profile_ids.dedup();
    assert_eq!(profile_ids, [14, 47, 67, 21, 65, 5, 35, 66, 64, 0, 32]);
}
