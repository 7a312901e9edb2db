"""Addresses and checksums of the official smallNORB and NORB files (LeCun, Huang and Bottou)."""

from capsule_models.data.norb_files import Source

_TOYS = ["animal", "human", "plane", "truck", "car"]

SOURCES = {
    "smallnorb": Source(
        url="https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/",
        classes=_TOYS,
        info_size=4,
        algorithm="md5",
        checksums={
            "smallnorb-5x46789x9x18x6x2x96x96-training": (
                "66054832f9accfe74a0f4c36a75bc0a2",
                "23c8b86101fbf0904a000b43d3ed2fd9",
                "51dee1210a742582ff607dfd94e332e3",
            ),
            "smallnorb-5x01235x9x18x6x2x96x96-testing": (
                "e4ad715691ed5a3a5f138751a4ceb071",
                "5aa791cd7e6016cf957ce9bdb93b8603",
                "a9454f3864d7fd4bb3ea7fc3eb84924e",
            ),
        },
    ),
    # These checksums are the ones that the skdata project recorded.
    "norb": Source(
        url="https://cs.nyu.edu/~ylclab/data/norb-v1.0/",
        classes=[*_TOYS, "blank"],
        info_size=10,
        algorithm="sha1",
        checksums={
            "norb-5x01235x9x18x6x2x108x108-testing-01": (
                "4a2a765a8a351e0c005aef54cf320ca53b04d50c",
                "ba6e05ca90b151997d3fca7082e7a6bd3a470fd4",
                "68c63325de7ac11e630de670dc2a9743d9826478",
            ),
            "norb-5x01235x9x18x6x2x108x108-testing-02": (
                "79e037950a5423fb126685705b4dfb874ca471f3",
                "13d11d472f26492e2ee68cf1cfccc23e143a97cb",
                "4431515f880ff20473bed2f6f1ffd00075a7ff40",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-01": (
                "38789c74538b0a3f86a4f854f0f0e3482451fd09",
                "b9ed38a6af5d9287872ab7064c416fd35dcea79b",
                "2e2e2a3eef2e0b70dd889ea84f3ce028869eb8de",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-02": (
                "a559ad82aad672ea281db8c437ea89ca6a76a9fa",
                "192e87e661f29890e0536bc6445b8fa43fbad832",
                "8b6cc488a6707e853d065efd338e0d6541f005eb",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-03": (
                "4318343182078b87af6e93eb7a1a0d63b55a7af4",
                "ca6f995f9f5b39ae614f8a355a70d53bf1ce4dff",
                "09460917f05e90337b110527a3840defa84650b2",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-04": (
                "32e193bb7234de588b67592ce04c57cb5b36412a",
                "2353025bfcf02ec6fd91171fcf1f964c2ff1f00b",
                "16e63a9cec76ce1b96ec7ab28ae01a3d35f6eba9",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-05": (
                "0669b2942215f05c33d7be07df352d96b5a4bbe3",
                "931f63df18ec27e18a3859e35953a6f2a6478b11",
                "75b0ef12a7987e88dfc27ce4abde3b6a6f6ba64a",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-06": (
                "779bf6ce2e69cc8cabaf0a1716e6528313c250b0",
                "48b91f77aa94dfbd04ccf57b753e4cd42d0631cf",
                "89ac793064083fec52182402a66dbe71ffaacebc",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-07": (
                "ef6410b90cae2d11a4609787806ae44cb2bbe719",
                "f29cd673bd9840abf0fecd68a4d328b698f50cfa",
                "265248cad68aabc1dc85eb0b68d390aac080d720",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-08": (
                "73302e20486b64824e29a907ec7a353c14c12215",
                "d3bc1d9111404d683b8ac6b7adb7e4fa972b765f",
                "f3678eca658b6c2484ed9d47ca13210c321a88c3",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-09": (
                "26ad80a8b99283804ab69207f81ff902343037b3",
                "801d3b16f7813a9e383507a933b1d8a292f3722b",
                "a4e404c0fa154a6fdb64b82bd6b3203e824f30e9",
            ),
            "norb-5x46789x9x18x6x2x108x108-training-10": (
                "f9d53d3cb99188b085ce304f826c95f1e3dc8e14",
                "1496bce011b0435da3f54e50560b66abfda9824e",
                "03cb78af70fc588b606b0d4b78d9df4396b096b8",
            ),
        },
    ),
}
