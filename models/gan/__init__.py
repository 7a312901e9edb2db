"""The capsule GANs of Upadhyay and Schrater (2018), their CNN baselines, and their evaluation."""
