"""Digests of the host source that the tests cover. Written by `python -m tests.integrations.record_sources`."""

DIGESTS_BY_RELEASE = {
    "diffusers 0.44.0": """
        00c5075c8773610e 0155ceb54a6d2201 0e0ab135696a4437 181739bf0a12b0e2 1a034fe4c3b920df 24a13c3437a49e1d
        27661a9149b4b9f3 31ff75785a980962 333f5286ca14a439 35f12475f92f7366 3cb1aa9e7628a7ed 5252c9acb3d2f373
        55479a8ef89b96c0 55f513c2c781ea4b 59cd36e7f8f5536a 66062c2175a9efc2 6beeff6f52856c56 70f04cf3106c379f
        7889db258ed41211 7e4bd655ca072518 829fc62d8d888f83 8438addda38a1265 8623452f43a3b2cf 8ffd0c58880f12d5
        91f40810f0e5d81a 9bc8314644f3a777 a0143b10250cc0cc a700e116fb631ba0 ad57610b0df5c3ff af8d1cbe75fdaf73
        afffb99acd515ba2 b25e4aa8fde799bf b694d1cfbeb7afc3 b94af19627fdfc1c bb5df8b78e98e39d bf27bac826f34a00
        c0de1439bd937d0f cccfd18730efcce3 d1ddc0818d56a0d8 d3f9beffcc7efea5 d8c1dd01b93b83df d8f6ed1f66940260
        d9490532ec3e309e d95abfed41697dfa dd48afa8643a9164 e18918b6d76bb1bb e689d6dbbfffc174 eaf8dd796ed4eee4
        ec51b9b6cb6e88c0 ec7e4f28c814e880 f59da342199a71d6 fc44101b65138738 fe19ff3c114933c3
    """,
    "nemo 3.0.0": """
        edaf78a68763517e f16a367034f2d4e4
    """,
    "torchaudio 2.11.0": """
        36e5b8d33455b4fb
    """,
    "torchaudio 2.11.1": """
        36e5b8d33455b4fb
    """,
    "transformers 5.17.0": """
        077f06d104ec186c 153029b8ff9f406f 155f16b16ccccc06 2153424712184fbc 219ee2801d294202 27a1afdf62010eb3
        2965dce36b9ada0d 58fa4231bff7c4d2 5a5c059a9176beb7 673606455122f4d6 715dfbb45b79512e 768384308928a6bf
        9d495cf4c9efbc8f 9edb64f3c5e32da1 a77dad66b372b6e5 a9f967064fcc16e1 d186c05f746f0c9d d2b8e4905eaf2642
        dbcdab47fb58582e ed180bc060fa241a ed756555a4f26c1c f1127912404903fb f86664ec8e2420c9 f9eaaa437c9f969e
        fe033b4754c70c0b
    """,
    "transformers 5.27.1": """
        077f06d104ec186c 153029b8ff9f406f 2153424712184fbc 219ee2801d294202 350d8b102e3c1ebd 58fa4231bff7c4d2
        5a5c059a9176beb7 715dfbb45b79512e 721e15afdde99b5e 75243893cdfaa508 768384308928a6bf 795ec61a9597912f
        9d495cf4c9efbc8f 9edb64f3c5e32da1 a77dad66b372b6e5 a9f967064fcc16e1 b5fc07a88a78ed46 b67eec691b03c47b
        d2b8e4905eaf2642 ec616efa85849310 ed756555a4f26c1c f1127912404903fb f86664ec8e2420c9 f9eaaa437c9f969e
        fe033b4754c70c0b
    """,
}
TESTED_DIGESTS = frozenset(" ".join(DIGESTS_BY_RELEASE.values()).split())
